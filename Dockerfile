# docker build -t quantd .                    the CPU image
# docker build -t quantd:gpu --target gpu .   the same binary, with the CUDA libraries that it loads

ARG RUST_IMAGE=rust:1.95-bookworm
ARG RUNTIME_IMAGE=debian:bookworm-slim
ARG CUDA_IMAGE=nvidia/cuda:12.8.1-runtime-ubuntu24.04

FROM ${RUST_IMAGE} AS build
WORKDIR /src
COPY . .
# Everything that the two images add, in one tree.
RUN cargo build --locked --release \
    && install -D -s target/release/quantd /out/usr/local/bin/quantd \
    && install -D -m 644 /etc/ssl/certs/ca-certificates.crt /out/etc/ssl/certs/ca-certificates.crt \
    && rm -rf target

FROM ${RUNTIME_IMAGE} AS cpu
COPY --from=build /out /
RUN install -d -o 10001 -g 10001 /data
USER 10001:10001
ENV QUANTD_LISTEN=0.0.0.0:8080 QUANTD_DATA_DIR=/data
EXPOSE 8080
HEALTHCHECK --interval=10s --timeout=6s --start-period=30s CMD ["quantd", "health"]
ENTRYPOINT ["quantd"]
CMD ["serve"]

FROM ${CUDA_IMAGE} AS gpu
COPY --from=build /out /
# An image without one of the libraries fails here, and not on its first start.
RUN install -d -o 10001 -g 10001 /data && ldconfig \
    && for library in nvrtc cublas cusolver; do ldconfig -p | grep "lib$library\.so\.1[123]" || exit; done
USER 10001:10001
ENV QUANTD_LISTEN=0.0.0.0:8080 QUANTD_DATA_DIR=/data QUANTD_DEVICE=cuda
EXPOSE 8080
HEALTHCHECK --interval=10s --timeout=6s --start-period=30s CMD ["quantd", "health"]
ENTRYPOINT ["quantd"]
CMD ["serve"]

FROM cpu
