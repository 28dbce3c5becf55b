# Runs the recovery suite over SSH on a SkyPilot cluster. Never launched, and never run on AMD hardware.
# From the top of the checkout:
#   ssh-keygen -t ed25519 -N '' -f ~/.ssh/trainquake
#   sky launch --cluster quake containers/skypilot.yaml
#   rsync -a quake:sky_workdir/reports/ reports/
name: trainquake
num_nodes: 2
workdir: .

resources:
  accelerators: MI300:8

envs:
  TORCH_INDEX: https://download.pytorch.org/whl/rocm7.2

# A key of its own, with which the first node logs in to the others.
file_mounts:
  ~/.ssh/trainquake: ~/.ssh/trainquake
  ~/.ssh/trainquake.pub: ~/.ssh/trainquake.pub

setup: |
  set -e
  chmod 600 ~/.ssh/trainquake
  cat ~/.ssh/trainquake.pub >> ~/.ssh/authorized_keys
  uv venv --seed --allow-existing --python 3.12 ~/stack
  . ~/stack/bin/activate
  pip install --index-url "$TORCH_INDEX" torch==2.13.0
  sh containers/install-stack
  pip install .

run: |
  if [ "$SKYPILOT_NODE_RANK" = 0 ]; then
    ~/stack/bin/pytest suites/ -k recovery --chaos-cluster containers/profiles/skypilot.toml
  fi
