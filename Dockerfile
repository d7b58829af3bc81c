FROM python:3.12-slim

# Triton compiles its launcher with a C compiler; torch.compile on a CPU needs C++.
RUN apt-get update \
    && apt-get install -y --no-install-recommends gcc g++ libc6-dev tini \
    && rm -rf /var/lib/apt/lists/*

# torch's wheel brings the CUDA libraries. The driver comes from the host, through `--gpus`.
# For a driver below 580 or a V100, build with `--build-arg TORCH_BUILD=cu126`.
ARG TORCH_BUILD=cu130
COPY requirements.txt /tmp/
COPY scripts/requirements_for_gpu.py /tmp/scripts/
RUN python /tmp/scripts/requirements_for_gpu.py > /tmp/chosen.txt \
    && pip install --no-cache-dir -r /tmp/chosen.txt
COPY . /tmp/source
RUN pip install --no-cache-dir --no-deps /tmp/source && rm -rf /tmp/source

RUN useradd --create-home --uid 1000 explorer && install -d -o explorer /data
USER explorer
WORKDIR /home/explorer
ENV PERFCORE_HOME=/data NVIDIA_DRIVER_CAPABILITIES=compute,utility
VOLUME /data
EXPOSE 8501
HEALTHCHECK --start-period=20s CMD ["python", "-c", "import urllib.request as u; u.urlopen('http://127.0.0.1:8501/_stcore/health', timeout=5)"]
# As process 1, the server would never reap what a replaced worker leaves.
ENTRYPOINT ["tini", "--"]
CMD ["perfcore", "serve", "--host", "0.0.0.0"]
