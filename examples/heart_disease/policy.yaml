# What any study may ask of a hospital.
#   fedopt client ... --policy examples/heart_disease/policy.yaml --stay
columns: {deny: [slope, ca, thal]}
labels: [num]
min_examples: 25
