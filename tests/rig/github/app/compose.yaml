name: app
services:
  server:
    image: rig/rocm
    command: sleep 600
    stop_grace_period: 0s
    devices: [/dev/kfd, /dev/dri]
    volumes: [".:/checkout", "models:/models"]
volumes:
  models:
