name: release
on:
  push:
    tags: ["v*"]
permissions:
  contents: read
  packages: write
jobs:
  test:
    uses: ./.github/workflows/test.yaml
  publish:
    needs: test
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - uses: azure/setup-helm@v4
      - name: Check that the tag is the version
        run: |
          grep -qx "version = \"${GITHUB_REF_NAME#v}\"" pyproject.toml
          echo "VERSION=${GITHUB_REF_NAME#v}" >> "$GITHUB_ENV"
          echo "REGISTRY=ghcr.io/${GITHUB_REPOSITORY,,}" >> "$GITHUB_ENV"
      - name: Log in
        env:
          TOKEN: ${{ github.token }}
        run: |
          docker login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<< "$TOKEN"
          helm registry login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<< "$TOKEN"
      - name: Push the images
        run: |
          for target in operator runtime runtime-gpu; do
            docker buildx build --load --target "$target" --tag "$REGISTRY/$target:$VERSION" .
            docker push "$REGISTRY/$target:$VERSION"
          done
      - name: Push the chart, which names them
        run: |
          sed -i "s|registry: localhost/pdserve|registry: $REGISTRY|" charts/pdserve/values.yaml
          helm package charts/pdserve
          helm push "pdserve-$VERSION.tgz" "oci://$REGISTRY/charts"
