# LangBot's own manifests, with langbox in place of the Box Runtime. See docs/backends.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

images:
  - name: langbox
    newName: registry.example/langbox # built from packaging/container
    newTag: latest

resources:
  - langbot.yaml # copy LangBot's docker/kubernetes.yaml to this name
  - access.yaml
  - volumes.yaml

patches:
  - path: deployments.yaml

configMapGenerator:
  - name: langbox
    namespace: langbot
    files: [config.yaml]

# Each sandbox gets its agent from the daemon's own image.
replacements:
  - source: {kind: Deployment, name: langbot-box, fieldPath: spec.template.spec.containers.0.image}
    targets:
      - select: {kind: Deployment, name: langbot-box}
        fieldPaths: ['spec.template.spec.containers.0.env.[name=LANGBOX_AGENT_IMAGE].value']
