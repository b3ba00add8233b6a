data: {name: npz, validation: 0.15}
model: net.py:UNet
loss: net.py:dice_loss
metrics:
  - dice                                            # of all pixels together
  - iou
  - scan_dice: {name: dice, per_example: true}      # the mean of each scan's own
  - net.py:area_error
algorithm: fedavg
client: {optimizer: {name: sgd, lr: 0.2}, batch_size: 8}
server: {early_stopping: {monitor: validation_dice, patience: 5}}
rounds: 30
