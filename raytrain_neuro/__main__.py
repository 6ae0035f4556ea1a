from raytrain_neuro.cli.main import run_program

run_program()
