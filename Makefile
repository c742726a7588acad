PYTHON ?= python3
BIN := .venv/bin
SUDO := $(if $(filter 0,$(shell id -u)),,sudo)

.PHONY: install demo test docs peer gpu slurm

install: .venv/installed

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --editable '.[dev]'
	touch $@

demo: install
	$(BIN)/avl-prompts run dualprompt-pgp --data digits --out runs/demo --overwrite \
		--backbone vit_tiny_patch16_224.augreg_in21k_ft_in1k --image-size 96 --epochs 4

test: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/pytest --numprocesses 2 --dist worksteal

docs: install
	$(BIN)/mkdocs build --strict

peer: .peer

.peer: .venv/installed
	$(BIN)/python -m pip install --upgrade --no-deps --target .peer timm==0.6.13

gpu: install peer
	$(BIN)/python -c "import torch; torch.cuda.init()"
	$(BIN)/pytest -m cuda
	$(BIN)/python benchmarks/speed

slurm: install
	command -v sbatch || $(SUDO) apt-get update
	command -v sbatch || $(SUDO) apt-get install --yes slurmctld slurmd slurm-client munge
	TEST_SLURM=1 $(BIN)/pytest tests/experiments/test_slurm.py
