# TuneD's build, not its version, decides where it looks for profiles.
%if %{undefined tuned_profiles}
%if 0%{?rhel} && 0%{?rhel} < 10
%global tuned_profiles %{_prefix}/lib/tuned
%else
%global tuned_profiles %{_prefix}/lib/tuned/profiles
%endif
%endif

Name:           tuned-epyc
Version:        0.3.0
Release:        1%{?dist}
Summary:        TuneD plugins and profiles for AMD EPYC servers
License:        GPL-2.0-or-later
Source:         %{name}-%{version}.tar.gz
BuildArch:      noarch

BuildRequires:  python3-devel
Requires:       numactl
Requires:       tuned >= 2.15
Requires(preun): tuned

%description
Tunes a server by its real shape: CPU pools by L3 domain, huge pages for each
NUMA node, NUMA balancing, and interrupts on the node of their device. A pool
can have its own services, power settings and share of the cache. All of
it takes effect without a reboot, and TuneD verifies it against the kernel.
Installing the package activates nothing.

%prep
%autosetup

%generate_buildrequires
%pyproject_buildrequires

%build
%pyproject_wheel

%install
%pyproject_install
%pyproject_save_files tuned_epyc
export PYTHONPATH=%{buildroot}%{python3_sitelib} PYTHONDONTWRITEBYTECODE=1
%{python3} %{buildroot}%{_bindir}/tuned-epyc install --root %{buildroot} \
    --site-dir %{python3_sitelib} --profile-dir %{tuned_profiles}
%{python3} packaging/manuals.py %{buildroot}%{_datadir}

%check
# The modules left out import TuneD, which a build root need not have.
%pyproject_check_import -e '*.plugins.*' -e '*.__main__'

%preun
if [ $1 -eq 0 ]; then
    %{_bindir}/tuned-epyc uninstall --keep-files || :
fi

%posttrans
if ! systemctl show -p DropInPaths tuned.service 2>/dev/null | grep -q tuned-epyc; then
    systemctl daemon-reload || :
fi
# The folder shows that the daemon has loaded an earlier version. A restart keeps the tuning.
if [ -d /run/tuned-epyc ]; then
    systemctl try-restart tuned.service || :
fi

%files -f %{pyproject_files}
%license LICENSE
%doc README.md CHANGELOG.md docs
%{_bindir}/tuned-epyc
%pycached %{python3_sitelib}/tuned/plugins/plugin_epyc_*.py
%pycached %{python3_sitelib}/tuned/profiles/functions/function_epyc_*.py
%{tuned_profiles}/epyc-*/
%{_prefix}/lib/systemd/system/tuned-epyc-*
%{_prefix}/lib/systemd/system/tuned.service.d/
%{_prefix}/lib/systemd/system-generators/tuned-epyc-generator
%config(noreplace) %{_sysconfdir}/tuned/epyc-*-variables.conf
%{_mandir}/man7/tuned-profiles-epyc.7*
%{_mandir}/man1/tuned-epyc.1*
%{_datadir}/bash-completion/completions/tuned-epyc

%changelog
* Mon Jan 04 2027 Tunedepyc maintainers <maintainers@users.noreply.tunedepyc.example> - 0.3.0-1
- See CHANGELOG.md

* Sat Jan 02 2027 Tunedepyc maintainers <maintainers@users.noreply.tunedepyc.example> - 0.2.1-1
- See CHANGELOG.md

* Sat Jan 02 2027 Tunedepyc maintainers <maintainers@users.noreply.tunedepyc.example> - 0.2.0-1
- See CHANGELOG.md

* Sat Jan 02 2027 Tunedepyc maintainers <maintainers@users.noreply.tunedepyc.example> - 0.1.0-1
- First release
