_target_: regression.Table
path: houses.csv  # numbers under a header
inputs: [area, rooms, age, distance]  # the columns to predict from
target: price  # the column to predict
val_fraction: 0.2  # the share of rows held out; read by the loop, not by Table
