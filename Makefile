PYTHON ?= python3
# Extra arguments for pytest or the benchmarks: make test ARGS='-k archive -x'
ARGS ?=
SEED ?= 1
ONLY ?=

BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable

# PROGRAM:PACKAGE, for each program that the system tests need from Debian.
DEBIAN_TOOLS := ip:iproute2 ss:iproute2 nsenter:util-linux setpriv:util-linux unshare:util-linux \
	redis-server:redis-server chromium:chromium \
	slurmctld:slurmctld slurmd:slurmd sbatch:slurm-client munged:munge ps:procps \
	gcc:gcc gcc:libc6-dev
# The same, from conda-forge.
CONDA_TOOLS := minio:minio-server etcd:etcd kube-apiserver:kubernetes-server
test-long: DEBIAN_TOOLS += dockerd:docker.io systemd-analyze:systemd containerd:containerd runc:runc \
	sshd:openssh-server rsync:rsync mkfs.ext4:e2fsprogs mkfs.btrfs:btrfs-progs \
	faketime:faketime busybox:busybox-static iptables:iptables /usr/lib/cni/bridge:containernetworking-plugins \
	qemu-system-x86_64:qemu-system-x86 cpio:cpio
test-long: CONDA_TOOLS += docker-compose:docker-compose kubelet:kubernetes-node kubectl:kubernetes-client

.PHONY: help demo test lint test-system test-long versions faults soak verdicts bench debian-tools conda-tools

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "%-12s %s\n", $$1, $$2 }' Makefile

demo: .venv/.has-ray ## Crash a worker on real Ray, then read its log from the archive
	$(BIN)/python examples/demo.py

test: .venv/.has-dev ## Run the tests that need only Python
	$(BIN)/python -m pytest -n 2 -m "not system" $(ARGS)

lint: .venv/.has-dev ## Check style, types and the direction of imports
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

test-system: .venv/.has-dev debian-tools conda-tools ## Run the tests that need root or outside tools
	$(BIN)/python -m pytest -m "system and not long" -rsfE $(ARGS)

test-long: .venv/.has-dev debian-tools conda-tools .tools/wheels .tools/verdicts/libraries .tools/kernel ## Run the system tests that CI has no time for
	$(BIN)/python -m pytest -m long -rsfE $(ARGS)

versions: .venv/.has-dev debian-tools ## Install beside four Rays and run the core stories; ONLY=oldest picks one
	$(BIN)/python -m tests.versions.environments $(ONLY)
	$(BIN)/python -m pytest -v $(addprefix tests/versions/,installs.py stories.py clusters.py) $(if $(ONLY),-k $(ONLY)) $(ARGS)

faults: .venv/.has-dev debian-tools ## Put a cluster with --peers through 40 faults; SEED=2 draws others
	FAULT_SEED=$(SEED) $(BIN)/python -m benchmarks faults

soak: .venv/.has-dev debian-tools ## Simulate a year of one busy node, then run an hour on real Ray in 256 MiB
	$(BIN)/python -m benchmarks year
	SOAK_SECONDS=3600 $(BIN)/python -m pytest -m long -s tests/system/test_standing_cluster.py

verdicts: .venv/.has-dev debian-tools .tools/verdicts/libraries ## Score `why` on 100 generated programs; SEED=2 draws others
	$(BIN)/python -m tests.verdicts run build/verdicts/$(SEED) --seed $(SEED) --libraries .tools/verdicts/libraries $(ARGS)
	$(BIN)/python -m tests.verdicts hangs build/verdicts/$(SEED) --seed $(SEED) --libraries .tools/verdicts/libraries

bench: .venv/.has-dev ## Measure raykeeper against its targets
	$(BIN)/python -m benchmarks $(ARGS)

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.has-ray: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) '.[ray]'
	@touch $@

.venv/.has-dev: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) '.[ray,dev]'
	@touch $@ .venv/.has-ray

debian-tools:
	@missing=$$(for tool in $(DEBIAN_TOOLS); do \
		PATH="$$PATH:/usr/sbin:/sbin" command -v "$${tool%:*}" >/dev/null || echo "$${tool#*:}"; \
	done | sort -u | xargs); \
	if [ -z "$$missing" ]; then :; \
	elif [ "$$(id -u)" = 0 ] && command -v apt-get >/dev/null; then \
		apt-get update -qq && apt-get install -y -qq --no-install-recommends $$missing; \
	else \
		echo "The system tests need these packages: $$missing. Install them, or run this as root on Debian." >&2; \
		exit 1; \
	fi

conda-tools:
	@for tool in $(CONDA_TOOLS); do \
		program=$${tool%:*}; \
		if [ -x ".tools/$$program/bin/$$program" ] || command -v "$$program" >/dev/null; then :; \
		elif command -v micromamba >/dev/null; then \
			micromamba create --yes --quiet --prefix "$(CURDIR)/.tools/$$program" -c conda-forge "$${tool#*:}" || exit; \
		else \
			echo "The system tests need $$program. Put it on PATH, or install micromamba and this will fetch it." >&2; \
			exit 1; \
		fi; \
	done

# Kept out of .venv, where they would hide a dependency that we forgot to declare.
.tools/verdicts/libraries: constraints.txt | $(BIN)/pip
	rm -rf $@ $@.partial
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --target $@.partial 'ray[data,serve,train,tune]' torch
	mv $@.partial $@

# Debian's kernel, unpacked and not installed, for the test that boots it.
.tools/kernel:
	rm -rf $@.partial && mkdir -p $@.partial
	apt-get update -qq
	cd $@.partial && apt-get download -qq $$(apt-cache depends linux-image-amd64 | awk '/Depends:/ { print $$2; exit }')
	dpkg-deb --extract $@.partial/*.deb $@.partial
	rm $@.partial/*.deb
	mv $@.partial $@

# For the image build in the tests, which has no network.
.tools/wheels: pyproject.toml constraints.txt | $(BIN)/pip
	rm -rf $@ $@.partial
	$(BIN)/python -m pip wheel --quiet --constraint constraints.txt --wheel-dir $@.partial . hatchling
	rm $@.partial/raykeeper-*.whl
	mv $@.partial $@
