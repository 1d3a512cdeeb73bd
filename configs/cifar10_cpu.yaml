# Every layer on the CPU.
model: ../models/cifar10
data: cifar10
layers:
  - {type: conv,    device: cpu}
  - {type: step,    device: cpu}
  - {type: conv,    device: cpu}
  - {type: maxpool, device: cpu}
  - {type: step,    device: cpu}
  - {type: conv,    device: cpu}
  - {type: step,    device: cpu}
  - {type: conv,    device: cpu}
  - {type: maxpool, device: cpu}
  - {type: step,    device: cpu}
  - {type: conv,    device: cpu}
  - {type: step,    device: cpu}
  - {type: conv,    device: cpu}
  - {type: maxpool, device: cpu}
  - {type: step,    device: cpu}
  - {type: flatten, device: cpu}
  - {type: gemm,    device: cpu}
  - {type: step,    device: cpu}
  - {type: gemm,    device: cpu}
