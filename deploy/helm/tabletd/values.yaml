image:
  # There is no public image: build one with `make image`, and push it where your cluster can pull it.
  repository: tabletd
  # The default is the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# Storage that every node shares. Give either `url` or `claim`.
remote:
  # s3://BUCKET/PREFIX. Put s3.endpoint and s3.region under `settings`.
  url: ""
  # A Secret with the keys `access-key` and `secret-key`.
  secret: ""
  # A ReadWriteMany PersistentVolumeClaim.
  claim: ""

# The nodes' identity, with which they can reach S3 without `remote.secret`.
serviceAccount:
  # One that exists, or the one to create. The default is the namespace's, or the release's name if it is created.
  name: ""
  create: false
  # For the one that is created, such as eks.amazonaws.com/role-arn.
  annotations: {}

auth:
  # A Secret with the keys `users` (a file made by `tabletd user add`), `gate-password` and, without TLS,
  # `node-secret`.
  secret: ""
  # The reader in that file as whom the rollout asks whether the cluster is green.
  gateUser: gate

# Runs without logins: whoever can reach a pod can read and delete everything.
insecure: false

tls:
  # A Secret with the keys `tls.crt`, `tls.key` and `ca.crt`, which all nodes share.
  secret: ""
  # The common names of the certificates that count as nodes'. The default is the subject of the one above.
  nodeNames: []
  # The Fluss port has no TLS, so with `secret` it is closed to other pods. This opens it, and accepts that Fluss
  # clients' passwords and rows cross the network unencrypted.
  allowPlaintextFluss: false

# Lets Fluss's clients in from outside Kubernetes, through a NodePort for each server. That port has no TLS.
flussOutside:
  # A name or an address at which they reach the cluster's node ports. Empty keeps them out.
  host: ""
  # That of server 0. The others follow it.
  firstPort: 30123

# Settings for every node, by their dotted names. Each role can add its own below.
settings:
  log.format: json

rollout:
  # A restarted pod is not ready, and so the next is not restarted, until the cluster is green.
  waitForGreen: true
  # How long `helm upgrade` and `helm rollback` wait for a healthy cluster before they give up.
  preUpgradeTimeout: 4m
  # How long a deleted pod goes on serving while another of its role is down. It is added to the grace period.
  stopTimeoutSeconds: 240

# A node ends within 19 s of SIGTERM.
terminationGracePeriodSeconds: 30

clusterDomain: cluster.local

# A node's id is its pod's ordinal.
coordinator:
  replicas: 3
  settings: {}
  persistence:
    size: 2Gi
    storageClass: ""
  resources:
    requests: {cpu: 100m, memory: 512Mi}
    limits: {memory: 512Mi}
  maxUnavailable: 1
  podAnnotations: {}
  env: []
  nodeSelector: {}
  tolerations: []
  # The default prefers a machine for each pod of the role.
  affinity: {}

server:
  replicas: 3
  settings: {}
  persistence:
    size: 50Gi
    storageClass: ""
  # memory.budget defaults to half of the limit.
  resources:
    requests: {cpu: "1", memory: 4Gi}
    limits: {memory: 4Gi}
  maxUnavailable: 1
  podAnnotations: {}
  env: []
  nodeSelector: {}
  tolerations: []
  affinity: {}
