VERSION := $(shell sed -n 's/^__version__ = "\(.*\)"/\1/p' tuned_epyc/__init__.py)
SOURCE := tuned-epyc-$(VERSION)
SOURCE_FILES := tuned_epyc profiles packaging docs setup.py pyproject.toml README.md CHANGELOG.md LICENSE
BUILD ?= build
DIST ?= dist
BIN := build/venv/bin
JOBS ?= 2
EMULATOR := qemu-system-x86 qemu-utils mmdebstrap e2fsprogs debian-archive-keyring acpica-tools

# Away from Fedora and EL, the package is built for EL9 unless these say otherwise.
RPM_DIST ?= .el9
RPM_SITELIB ?= /usr/lib/python3.9/site-packages
RPM_PROFILES ?= /usr/lib/tuned
FOREIGN = --nodeps --load packaging/rpm/foreign.macros -D 'dist $(RPM_DIST)' \
	-D 'python3_sitelib $(RPM_SITELIB)' -D 'tuned_profiles $(RPM_PROFILES)'

.PHONY: help test test-guest lint demo shell bench source rpm deb wheel lint-packages clean

test: build/venv/ready ## every test that needs no emulator
	@.ci/need hwloc-nox libvirt-clients libxml2-utils libgomp1 man-db
	$(BIN)/pytest -n $(JOBS) $(ARGS)

test-guest: build/venv/ready deb ## the package, on real kernels in emulated guests
	@.ci/need $(EMULATOR) rpm git
	$(BIN)/pytest -n $(JOBS) --durations=10 tests/guest $(ARGS)

lint: build/venv/ready ## ruff, mypy and the import rules
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

demo: deb ## a service lands in its pool, on an emulated EPYC
	@.ci/need $(EMULATOR)
	@python3 -m tests.emulator.demo

shell: deb ## a root shell on that guest, with the package installed
	@.ci/need $(EMULATOR)
	@python3 -m tests.emulator.shell $(ARGS)

bench: deb ## the benchmarks
	@.ci/need $(EMULATOR) hwloc-nox
	python3 -m tests.benchmarks $(ARGS)

source:
	@mkdir -p $(BUILD) $(DIST)
	@tar -czf $(BUILD)/$(SOURCE).tar.gz --exclude=__pycache__ --owner=0 --group=0 --mode=go=rX \
		--transform='s,^,$(SOURCE)/,' $(SOURCE_FILES)

rpm: source ## the RPM and its source RPM, in dist/
	@.ci/need rpm python3
	rpmbuild --quiet -ba -D '_topdir $(abspath $(BUILD))/rpm' -D '_sourcedir $(abspath $(BUILD))' \
		-D '_rpmdir $(abspath $(DIST))' -D '_srcrpmdir $(abspath $(DIST))' \
		-D '_rpmfilename %%{NAME}-%%{VERSION}-%%{RELEASE}.%%{ARCH}.rpm' \
		$(if $(shell rpm -E '%{?fedora}%{?rhel}' 2>/dev/null),,$(FOREIGN)) packaging/rpm/tuned-epyc.spec

deb: source ## the Debian package, in dist/
	@.ci/need debhelper dh-python python3
	@rm -rf $(BUILD)/deb && mkdir $(BUILD)/deb && tar -xf $(BUILD)/$(SOURCE).tar.gz -C $(BUILD)/deb
	@cd $(BUILD)/deb/$(SOURCE) && cp -r packaging/debian . && \
		{ PATH=/usr/bin:/bin dpkg-buildpackage -b -d -us -uc >../log 2>&1 || { cat ../log; false; }; }
	@cp $(BUILD)/deb/*.deb $(DIST) && echo Built $(DIST)/tuned-epyc_$(VERSION)_all.deb

wheel: source build/venv/ready ## the wheel, in dist/
	$(BIN)/pip wheel --quiet --no-deps --wheel-dir $(DIST) $(BUILD)/$(SOURCE).tar.gz

lint-packages: rpm deb ## rpmlint and lintian
	@.ci/need rpmlint lintian
	rpmlint --strict --rpmlintrc packaging/rpm/tuned-epyc.rpmlintrc $(DIST)/$(SOURCE)-*.rpm
	lintian --fail-on error,warning $(DIST)/tuned-epyc_$(VERSION)_all.deb

build/venv/ready: .ci/requirements.txt
	@.ci/need python3-venv
	python3 -m venv build/venv
	$(BIN)/pip install --quiet --disable-pip-version-check -r $<
	@touch $@

help:
	@sed -n 's/^\([a-z-]*\):.* ## /\1\t/p' Makefile | expand -t 15

clean:
	rm -rf build dist
