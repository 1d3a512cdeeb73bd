# The default placement of the original bnn_on_gpu: step and flatten on the CPU, the rest on the GPU.
model: ../models/cifar10
data: cifar10
layers:
  - {type: conv,    device: gpu, profile: XYZ}
  - {type: step,    device: cpu}
  - {type: conv,    device: gpu, profile: XYZ}
  - {type: maxpool, device: gpu, profile: XYZ}
  - {type: step,    device: cpu}
  - {type: conv,    device: gpu, profile: XYZ}
  - {type: step,    device: cpu}
  - {type: conv,    device: gpu, profile: XYZ}
  - {type: maxpool, device: gpu, profile: XYZ}
  - {type: step,    device: cpu}
  - {type: conv,    device: gpu, profile: XYZ}
  - {type: step,    device: cpu}
  - {type: conv,    device: gpu, profile: XYZ}
  - {type: maxpool, device: gpu, profile: XYZ}
  - {type: step,    device: cpu}
  - {type: flatten, device: cpu}
  - {type: gemm,    device: gpu, profile: XYZ}
  - {type: step,    device: cpu}
  - {type: gemm,    device: gpu, profile: XYZ}
