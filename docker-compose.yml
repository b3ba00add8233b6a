# A server and four clients that train over mutual TLS: docker compose up --build
# CONFIG names another config file, and RUN another folder under runs/. docs/docker.md has the rest.

x-party: &party
  init: true
  restart: on-failure:3
  cap_drop: [ALL]
  security_opt: [no-new-privileges:true]
  depends_on:
    setup: {condition: service_completed_successfully}

x-client: &client
  <<: *party
  image: fedopt-client
  pull_policy: never

services:
  setup:
    image: fedopt-server
    pull_policy: never
    user: root # to give away the folders, which Docker makes as root
    network_mode: none
    entrypoint: [sh, /setup.sh]
    environment:
      CLIENTS: site-0,site-1,site-2,site-3
      RUN: ${RUN:-docker}
    volumes:
      - ./docker/setup.sh:/setup.sh:ro
      - ./docker/credentials:/credentials
      - ./runs:/runs

  server:
    <<: *party
    image: fedopt-server
    build: {context: ., dockerfile: server/Dockerfile}
    # The run folder has the same relative path as on the host, so the path that is printed is right.
    command: config.yaml --listen 0.0.0.0:8443 --credentials /credentials --out runs/${RUN:-docker} --resume
    volumes:
      - ${CONFIG:-./docker/config.yaml}:/home/fedopt/config.yaml:ro
      - ./docker/credentials/server:/credentials:ro
      - ./runs/${RUN:-docker}:/home/fedopt/runs/${RUN:-docker}

  site-0:
    <<: *client
    build: {context: ., dockerfile: client/Dockerfile}
    command: --server server:8443 --name site-0 --partition 0 --credentials /credentials --state /state
    volumes: [./docker/credentials/site-0:/credentials:ro, site-0:/state]

  site-1:
    <<: *client
    command: --server server:8443 --name site-1 --partition 1 --credentials /credentials --state /state
    volumes: [./docker/credentials/site-1:/credentials:ro, site-1:/state]

  site-2:
    <<: *client
    command: --server server:8443 --name site-2 --partition 2 --credentials /credentials --state /state
    volumes: [./docker/credentials/site-2:/credentials:ro, site-2:/state]

  site-3:
    <<: *client
    command: --server server:8443 --name site-3 --partition 3 --credentials /credentials --state /state
    volumes: [./docker/credentials/site-3:/credentials:ro, site-3:/state]

volumes:
  site-0:
  site-1:
  site-2:
  site-3:
