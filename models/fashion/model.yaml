version: 2
temperature: 37.15
input: {shape: [28, 28, 1], dtype: uint8, layout: NHWC, background: 0}
classes: [T-shirt/top, Trouser, Pullover, Dress, Coat, Sandal, Shirt, Sneaker, Bag, Ankle boot]
layers:
  - {type: conv, channels: 64, size: 3, padding: 1}  # 28x28x64 integer
  - {type: maxpool, size: 2}                         # 14x14x64 integer
  - {type: step}                                     # 14x14x64 bits
  - {type: conv, channels: 64, size: 3, padding: 1}  # 14x14x64 integer
  - {type: maxpool, size: 2}                         # 7x7x64 integer
  - {type: step}                                     # 7x7x64 bits
  - {type: flatten}                                  # 1x1x3136 bits
  - {type: gemm, channels: 2048}                     # 1x1x2048 integer
  - {type: step}                                     # 1x1x2048 bits
  - {type: gemm, channels: 10}                       # 1x1x10 integer
