#!/bin/sh
# Makes the credentials that are missing, and hands each mounted folder to the user that the parties run as.
set -eu
fedopt certs --hosts server,localhost,127.0.0.1 --clients "$CLIENTS" --out /credentials
chown -R fedopt:fedopt /credentials /run-folder
chmod 700 /credentials/*
