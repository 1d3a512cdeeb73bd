# Every key of a config. Like the model beside it, this file never changes.
model: .
data: random
batch: 4
threads: 2
precision: fp16
default: {device: gpu, profile: XY, kernel: popcount, fuse: true}
layers:
  - {type: conv, name: L1, profile: XYZ, kernel: tensor}
  - {type: scale, fuse: false}
  - {type: prelu, name: stem, device: "gpu:1", profile: zy}
  - {type: step, device: cpu, profile: X}
  - {type: conv}
  - {type: scale}
  - {type: add}
  - {type: relu}
  - {type: avgpool}
  - {type: concat}
  - {type: quantize}
  - {type: conv}
  - {type: maxpool}
  - {type: step}
  - {type: globalavgpool}
  - {type: flatten}
  - {type: gemm}
  - {type: concat}
  - {type: gemm}
  - {type: softmax}
