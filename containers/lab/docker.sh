# shellcheck shell=bash disable=SC2154
# One Docker engine, on its usual socket.
start_docker

write_profile <<END
[docker]
image = "lab.invalid/empty:1"
$(cat image.toml)
END
