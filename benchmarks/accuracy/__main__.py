from benchmarks.parts import run_part

run_part("accuracy")
