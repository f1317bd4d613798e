apiVersion: v2
name: tabletd
description: A tablet server for primary-key tables with a changelog
type: application
version: 0.2.0
appVersion: "0.2.0"
kubeVersion: ">=1.25.0-0"
