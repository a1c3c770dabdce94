PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test test-drivers test-mysql test-old-celery lint chaos simulate bench

demo: $(VENV)/.base
	$(BIN)/python examples/checkout.py

# Most tests wait on other processes, so more of them run at once than there are cores.
test: $(VENV)/.dev $(VENV)/celery-types
	$(BIN)/python -m pytest -n 4 --dist worksteal $(ARGS)

# The oldest SQLAlchemy that is supported, with the drivers that it picks for a URL that names none.
test-drivers: $(VENV)/.dev $(VENV)/other-drivers
	PYTHONPATH=$(abspath $(VENV)/other-drivers) TEST_OTHER_DRIVERS=1 $(BIN)/python -m pytest -n 4 \
		tests/stores/test_conformance.py tests/stores/test_drivers.py tests/stores/test_stuck_connections.py \
		-k "not sqlite" $(ARGS)

# MySQL itself in place of MariaDB. TEST_MYSQLD names its program.
test-mysql: $(VENV)/.dev
	$(BIN)/python -m tests.rig.with_mysql $(BIN)/python -m pytest -n 4 --dist loadfile -k mysql \
		$(or $(ARGS),tests/stores tests/runtime/transactions/test_step_session.py tests/runtime/transactions/test_joining.py)

# The tests on real workers, with the oldest Celery that is supported. FULL=1 runs all of them, at their usual sizes.
ifeq ($(FULL),1)
ON_WORKERS := tests/system tests/chaos tests/worker/test_task_children.py
else
ON_WORKERS := tests/system/test_headers.py tests/system/test_celery_settings.py tests/system/test_embedded.py \
	tests/system/test_platforms.py::test_pools_and_databases tests/worker/test_task_children.py \
	tests/canvas/test_on_workers.py
endif
test-old-celery: $(VENV)/.dev $(VENV)/old-celery
	FULL= PYTHONPATH=$(abspath $(VENV)/old-celery) $(BIN)/python -m pytest -n 4 --dist worksteal $(or $(ARGS),$(ON_WORKERS))

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/orchestrator check .

chaos: $(VENV)/.dev
	$(BIN)/python -m tests.chaos $(ARGS)

simulate: $(VENV)/.dev
	$(BIN)/python -m tests.simulation $(ARGS)

bench: $(VENV)/.dev
	$(BIN)/python -m benchmarks $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/other-drivers: | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-deps --target $@ sqlalchemy==2.0.43 psycopg2-binary mysqlclient

$(VENV)/old-celery: | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-deps --target $@ celery==5.4.0 kombu==5.3.4 billiard==4.2.0 redis==5.2.1

# For the manual's examples only. The library uses parts of Celery that these stubs leave out.
$(VENV)/celery-types: | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-deps --target $@ celery-types==0.26.0

$(VENV)/.base: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

$(VENV)/.dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	touch $@ $(VENV)/.base
