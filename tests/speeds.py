"""Made-up profiles of the devices and stand-ins that are here."""

import dataclasses

import trivium
from trivium.profiles.estimate import default_profile
from trivium.profiles.machine import Machine
from trivium.profiles.profile import Profile


def profile_file(folder, ids, speeds, bandwidth=1e12):
    """`speeds` has the rate and the launch time of each kind of device."""
    profiles = []
    for device in trivium.create_context(emulate=True, devices=ids).devices:
        usual, (rate, launch) = default_profile(device), speeds[device.kind]
        copy = usual.upload and dataclasses.replace(usual.upload, bandwidth=bandwidth, latency=0.0)
        rates = dict.fromkeys(usual.throughput, rate)
        profiles.append(
            dataclasses.replace(usual, throughput=rates, launch=launch, upload=copy, download=copy)
        )
    Profile(Machine.current(), tuple(profiles), made_up=True).save(folder / "profile.json")
    return folder / "profile.json"
