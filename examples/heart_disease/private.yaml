# The same hospitals, with a privacy budget for each patient.
#   fedopt simulate examples/heart_disease/private.yaml data.path=FOLDER
rounds: 50
model: linear
privacy: {unit: example, epsilon: 1}
data:
  name: table
  names: [age, sex, cp, trestbps, chol, fbs, restecg, thalach, exang, oldpeak, slope, ca, thal, num]
  label: num
  classes: {healthy: [0], disease: [1, 2, 3, 4]}
  # Nothing is read from the patients: these are round figures for adults at a cardiology clinic.
  # A gap is filled with the mean.
  features:
    age: {mean: 55, std: 10}
    sex: {mean: 0.5, std: 0.5}
    cp: [1, 2, 3, 4]
    trestbps: {mean: 130, std: 20}
    chol: {mean: 200, std: 100}
    fbs: {mean: 0, std: 1}
    restecg: [0, 1, 2]
    thalach: {mean: 140, std: 25}
    exang: {mean: 0.5, std: 0.5}
    oldpeak: {mean: 1, std: 1}
