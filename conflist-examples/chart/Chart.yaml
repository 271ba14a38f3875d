apiVersion: v2
name: gangway
description: A cluster's pod network and NetworkPolicy
version: 0.3.0
appVersion: 0.3.0
