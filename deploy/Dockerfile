# From the project's root:  docker build -f deploy/Dockerfile -t REGISTRY/sdewan-sync:0.3.0 .
FROM docker.io/library/rust:1.95-bookworm AS build
WORKDIR /src
COPY . .
RUN deploy/build-static /sdewan-sync

FROM scratch
COPY --from=build /sdewan-sync /sdewan-sync
USER 65532:65532
ENTRYPOINT ["/sdewan-sync"]
CMD ["run"]
