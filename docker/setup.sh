#!/bin/sh
# Makes the credentials that are missing, and hands each mounted folder to the user that the parties run as.
set -eu
fedopt certs --hosts server,localhost,127.0.0.1 --clients "$CLIENTS" --out /credentials
mkdir -p "/runs/$RUN"
chown -R fedopt:fedopt /credentials/* "/runs/$RUN"
chmod 700 /credentials/*
# Where Docker made these two as root, they go to whoever owns the checkout.
chown --from=0 --reference=/setup.sh /credentials /runs
