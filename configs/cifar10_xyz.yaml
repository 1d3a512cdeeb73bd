# Every layer on the GPU, spread over images, windows and neurons.
model: ../models/cifar10
data: cifar10
layers:
  - {type: conv,    device: gpu, profile: XYZ}
  - {type: step,    device: gpu, profile: XYZ}
  - {type: conv,    device: gpu, profile: XYZ}
  - {type: maxpool, device: gpu, profile: XYZ}
  - {type: step,    device: gpu, profile: XYZ}
  - {type: conv,    device: gpu, profile: XYZ}
  - {type: step,    device: gpu, profile: XYZ}
  - {type: conv,    device: gpu, profile: XYZ}
  - {type: maxpool, device: gpu, profile: XYZ}
  - {type: step,    device: gpu, profile: XYZ}
  - {type: conv,    device: gpu, profile: XYZ}
  - {type: step,    device: gpu, profile: XYZ}
  - {type: conv,    device: gpu, profile: XYZ}
  - {type: maxpool, device: gpu, profile: XYZ}
  - {type: step,    device: gpu, profile: XYZ}
  - {type: flatten, device: gpu, profile: XYZ}
  - {type: gemm,    device: gpu, profile: XYZ}
  - {type: step,    device: gpu, profile: XYZ}
  - {type: gemm,    device: gpu, profile: XYZ}
