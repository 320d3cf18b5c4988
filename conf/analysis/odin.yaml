# The figures of the ODIN paper's analysis, added to the report.
images: 1000 # of each set
temperatures: [1, 2, 5, 10, 20, 50, 100, 200, 500, 1000]
epsilons: [0, 0.0005, 0.001, 0.0014, 0.002, 0.003, 0.004, 0.007, 0.01]
