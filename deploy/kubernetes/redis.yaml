# One durable Redis. While it restarts, keyed writes are refused and other calls run.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: callgate-redis
spec:
  serviceName: callgate-redis
  replicas: 1
  selector:
    matchLabels: {app.kubernetes.io/name: callgate-redis}
  template:
    metadata:
      labels: {app.kubernetes.io/name: callgate-redis}
    spec:
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 999
        fsGroup: 999
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: redis
          image: redis:7.4-alpine
          args: [redis-server, /etc/redis/redis.conf, --requirepass, $(REDISCLI_AUTH)]
          ports:
            - {name: redis, containerPort: 6379}
          env:
            - name: REDISCLI_AUTH
              valueFrom:
                secretKeyRef: {name: callgate, key: REDIS_PASSWORD}
          readinessProbe:
            exec: {command: [sh, -c, "redis-cli ping | grep -q PONG"]}
            periodSeconds: 2
          resources: # twice maxmemory, for rewriting the append-only file
            requests: {cpu: 250m, memory: 2Gi}
            limits: {memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: config, mountPath: /etc/redis, readOnly: true}
            - {name: data, mountPath: /data}
      volumes:
        - {name: config, configMap: {name: callgate-redis}}
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 8Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: callgate-redis
spec:
  selector: {app.kubernetes.io/name: callgate-redis}
  ports:
    - {name: redis, port: 6379, targetPort: redis}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: callgate-redis
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: callgate-redis}
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: callgate}
      ports:
        - {port: redis}
