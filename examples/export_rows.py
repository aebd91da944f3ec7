"""Write a simulator's training rows, for a library that lives in another virtual environment.

python examples/export_rows.py sims/kuairand rows.csv

The file has the rows with a primary response. `rectools_scores.py` turns it into a table of scores.
"""

import sys

import kuaisim

if __name__ == "__main__":
    simulator = kuaisim.load_simulator(sys.argv[1])
    rows = simulator.training_rows()
    rows[rows[simulator.catalogue.behaviours.primary] == 1].to_csv(sys.argv[2], index=False)
