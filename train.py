from oodlab.cli.hydra_app import run_hydra_command

if __name__ == "__main__":
    run_hydra_command("train")
