PYTHON ?= python3

.PHONY: stubs

stubs: .tools/stubs/.ready
	scripts/stubs.sh

.tools/stubs/.ready: requirements/stubs.txt
	$(PYTHON) -m venv .tools/stubs
	.tools/stubs/bin/python -m pip install --quiet -r $<
	touch $@
