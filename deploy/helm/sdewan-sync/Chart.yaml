apiVersion: v2
name: sdewan-sync
description: Keeps an SD-WAN CNF's rules equal to the pods of each SdewanApplication
type: application
version: 0.3.0
appVersion: 0.3.0
kubeVersion: ">=1.23.0-0"
keywords: [sd-wan, openwrt, akraino]
