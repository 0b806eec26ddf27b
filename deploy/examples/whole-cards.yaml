# Two A100s, shared with nobody.
apiVersion: v1
kind: Pod
metadata:
  name: whole-cards
  annotations:
    vramshare.io/cards: "2"
    vramshare.io/models: A100
spec:
  containers:
    - name: main
      image: localhost/workload:dev
      command: [sleep, "3600"]
