"""A fake kernel with amd-pstate, a full resctrl and a NIC whose queues can change."""

import errno
import os
import re
import shutil
from pathlib import Path

from tuned_epyc.machine.cpuset import pack, parse

from .kernel import FakeHost, refuse

CPU, RESCTRL = "/sys/devices/system/cpu", "/sys/fs/resctrl"
LOWEST, NOMINAL, TOP = 400_000, 2_400_000, 3_700_000
PREFERENCES = "default performance balance_performance balance_power power"


class EquippedHost(FakeHost):
    """Its L3 ids are out of order, as on a Genoa, and its top bandwidth is that of Zen 5."""

    classes, top_bandwidth = 16, 4096

    def __init__(self, root, machine, linux="6.12"):
        super().__init__(root, machine, linux)
        self.l3_ids = [8 * (n % 2) + 4 * (n // 2 % 2) + n // 4 for n in range(len(machine.l3s))]
        self.channels = {}  # The most and the present number, by link.
        self._requests = {}  # The frequency limits that were written, by path.
        for number, l3 in zip(self.l3_ids, machine.l3s):
            self.put({f"{CPU}/cpu{cpu}/cache/index3/id": number for cpu in l3})
            self.put({f"{CPU}/cpu{cpu}/cache/index3/size": "32768K" for cpu in l3})
        for cpu in machine.cpus:
            files = {
                "power/pm_qos_resume_latency_us": 0,
                **{f"cpuidle/state{n}/latency": latency for n, latency in enumerate((0, 1, 800))},
                "cpufreq/related_cpus": cpu,
                "cpufreq/scaling_available_governors": "performance powersave",
                "cpufreq/scaling_governor": "powersave",
                "cpufreq/energy_performance_available_preferences": PREFERENCES,
                "cpufreq/energy_performance_preference": "balance_performance",
                "cpufreq/amd_pstate_max_freq": TOP,
                "cpufreq/cpuinfo_min_freq": LOWEST,
                "cpufreq/boost": 1,
            }
            self.put({f"{CPU}/cpu{cpu}/{name}": value for name, value in files.items()})
            self._clamp(f"{CPU}/cpu{cpu}/cpufreq")
        self.make_folder(RESCTRL)

    def use_passive_mode(self):
        for path in Path(self.path(CPU)).glob("cpu*/cpufreq/energy_*"):
            path.unlink()
        governors = "performance schedutil"
        self.put(
            {
                f"{CPU}/cpu{cpu}/cpufreq/scaling_available_governors": governors
                for cpu in self.cpus_online
            }
        )

    def power(self, cpu):
        names = (
            "scaling_governor",
            "energy_performance_preference",
            "boost",
            "scaling_min_freq",
            "scaling_max_freq",
        )
        files = ("power/pm_qos_resume_latency_us", *(f"cpufreq/{name}" for name in names))
        return " ".join(self.get(f"{CPU}/cpu{cpu}/{file}") for file in files)

    def state(self):
        groups = {
            str(p): p.read_text() for p in Path(self.path(RESCTRL)).glob("**/*") if p.is_file()
        }
        power = [self.power(cpu) for cpu in sorted(self.cpus(f"{CPU}/present"))]
        return (
            *super().state(),
            groups,
            power,
            {link: [*own] for link, own in self.channels.items()},
        )

    def write(self, name, value):
        folder, file = os.path.split(name)
        if name.startswith(RESCTRL):
            self.record("write", name, str(value))
            (self._set_schemata if file == "schemata" else self._set_cpus)(folder, value)
        elif folder.endswith("/cpufreq"):
            self.record("write", name, str(value))
            self._set_policy(folder, file, value)
        else:
            super().write(name, value)

    def _set_policy(self, folder, file, value):
        preference = f"{folder}/energy_performance_preference"
        if int(re.search(r"cpu(\d+)", folder)[1]) not in self.cpus_online:
            refuse(errno.EBUSY)
        if file.startswith("energy") and value != "performance" == self.get(
            f"{folder}/scaling_governor"
        ):
            refuse(errno.EBUSY)
        if (file, value) == ("scaling_governor", "performance") and self.exists(preference):
            self.put({preference: value})
        if file == "scaling_governor" and self.exists(preference):
            listed = value if value == "performance" else PREFERENCES
            self.put({f"{folder}/energy_performance_available_preferences": listed})
        if file.endswith("_freq"):
            self._requests[f"{folder}/{file}"] = int(value)
        self.put({f"{folder}/{file}": value})
        self._clamp(folder)

    def _clamp(self, folder):
        top = TOP if self.get(f"{folder}/boost") == "1" else NOMINAL
        high = min(top, self._requests.get(f"{folder}/scaling_max_freq", top))
        low = min(high, self._requests.get(f"{folder}/scaling_min_freq", LOWEST))
        limits = {"cpuinfo_max_freq": top, "scaling_max_freq": high, "scaling_min_freq": low}
        self.put({f"{folder}/{name}": value for name, value in limits.items()})

    def mount(self, kind, folder):
        self.record("mount", kind)
        self.put(
            {f"{RESCTRL}/info/L3/cbm_mask": "ffff", f"{RESCTRL}/info/L3/num_closids": self.classes}
        )
        self._fill(RESCTRL)
        self.put({f"{RESCTRL}/cpus_list": pack(self.cpus_online)})

    def unmount(self, folder):
        self.record("unmount", folder)
        shutil.rmtree(self.path(folder))
        os.mkdir(self.path(folder))

    def make_group(self, folder):
        self.record("mkdir", folder)
        if os.path.dirname(folder) == RESCTRL and len(self._groups()) >= self.classes:
            refuse(errno.ENOSPC)
        self._fill(folder)

    def remove_group(self, folder):
        self.record("rmdir", folder)
        self._set_cpus(folder, "")
        shutil.rmtree(self.path(folder))

    def schemata(self, group=""):
        """Gives the mask and the bandwidth of each L3, in the order of l3:N."""
        values = self._values(f"{RESCTRL}/{group}")
        return [f"{values['L3'][n]} {values['MB'][n]}" for n in self.l3_ids]

    def _groups(self):
        return [
            str(path.parent)[len(self.root) :]
            for path in Path(self.path(RESCTRL)).glob("**/schemata")
        ]

    def _fill(self, folder):
        counters = (
            f"mon_L3_{n:02}/{name}"
            for n in self.l3_ids
            for name in ("llc_occupancy", "mbm_total_bytes")
        )
        self.put(
            {f"{folder}/cpus_list": "", **{f"{folder}/mon_data/{name}": 0 for name in counters}}
        )
        if "mon_groups" not in folder:
            os.makedirs(self.path(f"{folder}/mon_groups"))
            self._store(
                folder,
                {
                    "L3": dict.fromkeys(self.l3_ids, "ffff"),
                    "MB": dict.fromkeys(self.l3_ids, self.top_bandwidth),
                },
            )

    def _values(self, folder):
        lines = re.findall(r"(\w+):(.*)", self.read(f"{folder}/schemata"))
        return {
            name: {int(n): v for n, v in re.findall(r"(\d+)= *(\w+)", own)} for name, own in lines
        }

    def _store(self, folder, values):
        lines = (
            f"  {name}:" + ";".join(f"{n}={v:>4}" for n, v in sorted(own.items()))
            for name, own in values.items()
        )
        self.put({f"{folder}/schemata": "\n".join(lines)})

    def _set_schemata(self, folder, line):
        values, (resource, _, pairs) = self._values(folder), line.partition(":")
        for number, value in (pair.split("=") for pair in pairs.split(";")):
            if int(number) not in self.l3_ids or (
                resource == "MB" and int(value) > self.top_bandwidth
            ):
                refuse(errno.EINVAL)
            values[resource][int(number)] = value.zfill(4) if resource == "L3" else value
        self._store(folder, values)

    def _set_cpus(self, folder, text):
        cpus, given_up = parse(text), self.cpus(f"{folder}/cpus_list") - parse(text)
        if not cpus <= self.cpus_online:
            refuse(errno.EINVAL)
        for other in self._groups() if "mon_groups" not in folder else ():
            rest = self.cpus(f"{other}/cpus_list") - cpus
            self.put({f"{other}/cpus_list": pack(rest | given_up if other == RESCTRL else rest)})
        self.put({f"{folder}/cpus_list": pack(cpus)})

    def set_online(self, cpus):
        returned = parse(cpus) - self.cpus_online
        super().set_online(cpus)
        for group in self._groups():
            own = self.cpus(f"{group}/cpus_list") & self.cpus_online
            self.put({f"{group}/cpus_list": pack(own | returned if group == RESCTRL else own)})

    def give_channels(self, link, most):
        self.channels[link] = [most, most]
        self.put({f"/sys/class/net/{link}/ifindex": 10 + len(self.channels)})
        self._show_queues(link)

    def ask_link(self, link, request):
        if link not in self.channels:
            refuse(errno.EOPNOTSUPP)
        if request[0] == 0x3D:
            self.record("channels", link, request[8])
            self.channels[link][1] = (
                request[8] if request[8] <= self.channels[link][0] else refuse(errno.EINVAL)
            )
            self._show_queues(link)
        most, now = self.channels[link]
        return [request[0], 0, 0, 0, most, 0, 0, 0, now]

    def _show_queues(self, link):
        shutil.rmtree(self.path(f"/sys/class/net/{link}/queues"), ignore_errors=True)
        queues = range(self.channels[link][1])
        self.put({f"/sys/class/net/{link}/queues/tx-{n}/xps_cpus": f"{1 << n:08x}" for n in queues})
