# Logistic regression over four hospitals, from the UCI Heart Disease files as they are published.
#   fedopt simulate examples/heart_disease/config.yaml data.path=FOLDER
rounds: 50
model: linear
data:
  name: table
  # The files have no header row.
  names: [age, sex, cp, trestbps, chol, fbs, restecg, thalach, exang, oldpeak, slope, ca, thal, num]
  label: num
  classes: {healthy: [0], disease: [1, 2, 3, 4]}
  categorical: [cp, restecg]
  # From here on, the rows, columns and split of FLamby's Fed-Heart-Disease.
  ignore: [slope, ca, thal]
  incomplete: drop
  test_fraction: 0.34
  split_seed: 43
