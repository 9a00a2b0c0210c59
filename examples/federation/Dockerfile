# From the repository's root:
#   docker build -f examples/federation/Dockerfile -t covey .
#   docker run --user "$(id -u)" -v "$PWD:/party" -p 8443:8443 covey serve plan.toml --out run
#   docker run --user "$(id -u)" -v "$PWD:/party" covey join https://hub.example.org:8443 --data patients.csv
FROM python:3.11 AS build
COPY pyproject.toml constraints.txt README.md /source/
COPY src /source/src
RUN python -m venv /opt/covey \
    && /opt/covey/bin/pip install --no-cache-dir -c /source/constraints.txt "/source[deploy,formats,privacy]"

FROM python:3.11-slim
COPY --from=build /opt/covey /opt/covey
ENV PATH=/opt/covey/bin:$PATH COVEY_CACHE=/party/cache USER=covey
WORKDIR /party
ENTRYPOINT ["covey"]
