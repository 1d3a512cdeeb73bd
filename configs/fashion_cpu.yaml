# Every layer on the CPU.
model: ../models/fashion
data: fashion-mnist
layers:
  - {type: conv,    device: cpu}
  - {type: maxpool, device: cpu}
  - {type: step,    device: cpu}
  - {type: conv,    device: cpu}
  - {type: maxpool, device: cpu}
  - {type: step,    device: cpu}
  - {type: flatten, device: cpu}
  - {type: gemm,    device: cpu}
  - {type: step,    device: cpu}
  - {type: gemm,    device: cpu}
