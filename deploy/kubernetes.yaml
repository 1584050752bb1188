# Front ends over a pool of vLLM engines. Build the image from deploy/Dockerfile, set its name and the model, then:
#   kubectl create secret generic wholeturn --from-literal=api-key=KEY --from-literal=engine-key=ANOTHER_KEY
#   kubectl apply -f deploy/kubernetes.yaml
apiVersion: v1
kind: ConfigMap
metadata:
  name: wholeturn
data:
  MODEL: HuggingFaceTB/SmolLM3-3B
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: wholeturn-engine
spec:
  replicas: 3
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}  # needs no spare GPU
  selector:
    matchLabels: {app: wholeturn-engine}
  template:
    metadata:
      labels: {app: wholeturn-engine}
    spec:
      enableServiceLinks: false
      terminationGracePeriodSeconds: 90
      containers:
        - name: vllm
          image: wholeturn
          command: [vllm, serve, $(MODEL)]
          args:
            - --scheduler-cls=wholeturn.engines.vllm.hook.Scheduler
            - --enable-prompt-tokens-details
            - --disable-uvicorn-access-log
          envFrom:
            - configMapRef: {name: wholeturn}
          env:
            - name: VLLM_API_KEY
              valueFrom:
                secretKeyRef: {name: wholeturn, key: engine-key}
          ports:
            - {name: http, containerPort: 8000}
          resources:
            limits: {nvidia.com/gpu: 1}
          volumeMounts:
            - {name: shm, mountPath: /dev/shm}
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            failureThreshold: 180
          readinessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 10
            failureThreshold: 6
          lifecycle:
            preStop:  # its address leaves the service meanwhile, and most turns finish. The rest move
              exec: {command: [sleep, "60"]}
      volumes:
        - name: shm
          emptyDir: {medium: Memory}
---
apiVersion: v1
kind: Service
metadata:
  name: wholeturn-engine
spec:
  clusterIP: None  # headless: the name has one address for each engine that is ready
  selector: {app: wholeturn-engine}
  ports:
    - {name: http, port: 8000}
---
# vLLM's key does not guard all its routes, and the hook compiles any grammar that it is sent.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: wholeturn-engine
spec:
  podSelector:
    matchLabels: {app: wholeturn-engine}
  ingress:
    - from:
        - podSelector:
            matchLabels: {app: wholeturn}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: wholeturn
spec:
  replicas: 2
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels: {app: wholeturn}
  template:
    metadata:
      labels: {app: wholeturn}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "8000"}
    spec:
      enableServiceLinks: false
      terminationGracePeriodSeconds: 330  # more than --unready-s and --drain-timeout-s together
      containers:
        - name: wholeturn
          image: wholeturn
          args:
            - $(MODEL)
            - --upstream=http://wholeturn-engine:8000
            - --max-crashes=3  # these pods cannot see each other's suspects, so a second death is no proof
            - --store=off  # each pod would have stored responses of its own
            - --restart-timeout-s=1800  # as long as an engine may take to start
            - --drain-timeout-s=300
            - --log-format=json
            - --disable-uvicorn-access-log
          envFrom:
            - configMapRef: {name: wholeturn}
          env:
            - name: VLLM_API_KEY
              valueFrom:
                secretKeyRef: {name: wholeturn, key: api-key}
            - name: WHOLETURN_UPSTREAM_API_KEY
              valueFrom:
                secretKeyRef: {name: wholeturn, key: engine-key}
          ports:
            - {name: http, containerPort: 8000}
          resources:
            requests: {cpu: "2", memory: 2Gi}
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 2
          livenessProbe:
            httpGet: {path: /live, port: http}
            timeoutSeconds: 5
            failureThreshold: 6
---
apiVersion: v1
kind: Service
metadata:
  name: wholeturn
spec:
  selector: {app: wholeturn}
  ports:
    - {name: http, port: 8000}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: wholeturn-engine
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: wholeturn-engine}
