# Compose starts a service in one step, and the later ones use it and its volume.
on: push
jobs:
  test:
    runs-on: self-hosted
    env:
      COMPOSE_PROGRESS: quiet
    steps:
      - uses: actions/checkout@v4
      # alloc
      - name: Start
        run: docker compose up -d; docker compose exec -T server sh -c 'echo weights >/models/tiny'
      - name: Test
        run: docker compose exec -T server sh -c 'cat /models/tiny; /checkout/ci/gpus; /checkout/tests/unit.sh'
      - name: Test in a new container
        run: docker compose run --rm -T server cat /models/tiny; docker compose ps --format '{{.Name}}'
      - name: Stop
        if: always()
        run: docker compose down -v
      - uses: actions/upload-artifact@v4
        with: {name: reports, path: tests/reports}
