# Logistic regression over hospitals' spreadsheets. See docs/tables.md.
rounds: 20
model: linear
data:
  name: table
  label: Outcome
  ignore: [Patient ID]
