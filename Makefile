PYTHON ?= python3
UV := .cache/uv/bin/uv
BIN := .venv/bin

.PHONY: env constraints

env: .venv/.built

$(UV):
	$(PYTHON) -m venv .cache/uv
	.cache/uv/bin/pip install --quiet uv==0.14.0

.venv/.built: pyproject.toml constraints.txt | $(UV)
	$(UV) venv --quiet --allow-existing --python .cache/uv/bin/python .venv
	$(UV) pip install --quiet --python .venv --editable . --group dev --constraints constraints.txt
	touch $@

constraints: | $(UV)
	$(UV) pip compile --quiet pyproject.toml --group dev --universal --python-version 3.11 --no-annotate \
		--custom-compile-command "make constraints" --output-file constraints.txt
