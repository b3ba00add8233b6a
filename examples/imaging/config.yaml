data: {name: images, size: 16, channels: 1, crop: 1}
model: {name: cnn, width: 0.25}
rounds: 20
