# The broker, with nothing beside it. See docs/guides/install.md.
FROM --platform=$BUILDPLATFORM golang:1.26 AS build
WORKDIR /src
COPY go.mod go.sum ./
RUN go mod download
COPY . .
ARG TARGETARCH
ARG VERSION=dev
RUN scripts/internal/release/build nexusd "linux/$TARGETARCH" "$VERSION" /out && mkdir /empty

FROM scratch
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY --from=build /out/LICENSE /out/THIRD-PARTY-NOTICES /usr/share/doc/nexusd/
COPY --from=build /out/nexusd /usr/bin/
COPY --from=build --chown=65532:65532 /empty /data
USER 65532:65532
ENV PATH=/usr/bin NEXUS_DATA_DIR=/data
VOLUME /data
EXPOSE 80 443 443/udp
HEALTHCHECK --interval=30s --timeout=10s --start-period=30s CMD ["nexusd", "health"]
ENTRYPOINT ["nexusd"]
CMD ["serve"]
