# Each stage has the shape of a well-known image, and none of its bulk. A case borrows Python, git, MPI and PyTorch
# from the machine by read-only mounts, one of which covers /usr. So nothing here lies below /usr.

FROM rig/rocm AS base
ENV PATH=/usr/local/bin:/usr/bin:/bin
RUN mkdir -m 700 /root && mkdir -m 1777 -p /var/tmp && echo root:x:0:0::/root:/bin/sh >/etc/passwd

# rocm/pytorch: a venv on PATH, a user of its own, and a working directory.
FROM base AS pytorch
RUN mkdir -p /opt/venv/bin /app && ln -s /usr/bin/python3 /opt/venv/bin/python \
    && printf 'home = /usr/bin\ninclude-system-site-packages = true\n' >/opt/venv/pyvenv.cfg \
    && printf '#!/bin/sh\nPYTHONPATH=$(echo /usr/share/python-wheels/pip-*) exec python -m pip "$@"\n' >/opt/venv/bin/pip \
    && chmod +x /opt/venv/bin/pip \
    && echo jenkins:x:1000:1000::/var/lib/jenkins:/bin/sh >>/etc/passwd && echo jenkins:x:1000: >>/etc/group
ENV PATH=/opt/venv/bin:$PATH VIRTUAL_ENV=/opt/venv LANG=C.UTF-8 PYTORCH_ROCM_ARCH="gfx90a;gfx942"
WORKDIR /app
USER jenkins

# vLLM: the entry point is a server, and uv has put Python under /root.
FROM base AS vllm
RUN mkdir -p /root/.local/share/uv/bin /opt/venv/bin && ln -s /usr/bin/python3 /root/.local/share/uv/bin/python \
    && ln -s /root/.local/share/uv/bin/python /opt/venv/bin/uv-python \
    && printf '#!/bin/sh\necho "serving the model $1"\n' >/bin/serve && chmod +x /bin/serve
ENV PATH=/opt/venv/bin:$PATH
WORKDIR /vllm-workspace
ENTRYPOINT ["/bin/serve"]

# SGLang: tuning by variables, sources in a folder of root's, and a volume.
FROM base AS sglang
RUN mkdir -p /sgl-workspace/python && echo 'VERSION = "0.5"' >/sgl-workspace/python/sglang.py \
    && mkdir -m 1777 /models && echo weights >/models/small
ENV PYTHONPATH=/sgl-workspace/python NCCL_MIN_NCHANNELS=112 HSA_NO_SCRATCH_RECLAIM=1
WORKDIR /sgl-workspace
VOLUME /models

# NGC: the entry point prints a banner and runs the command, and libraries lie in a folder of their own.
FROM base AS ngc
RUN mkdir -p /opt/vendor/lib && printf '#!/bin/sh\necho "== PyTorch =="\nexec "$@"\n' >/opt/vendor/entrypoint \
    && chmod +x /opt/vendor/entrypoint
ENV LD_LIBRARY_PATH=/opt/vendor/lib NVIDIA_VISIBLE_DEVICES=all
WORKDIR /workspace
ENTRYPOINT ["/opt/vendor/entrypoint"]

# micromamba: only the entry point activates the environment.
FROM base AS micromamba
RUN mkdir -p /opt/conda/bin && printf '#!/bin/sh\necho "in $CONDA_PREFIX:" "$@"\n' >/opt/conda/bin/conda-tool \
    && printf '#!/bin/sh\nexport CONDA_PREFIX=/opt/conda PATH=/opt/conda/bin:$PATH\nexec "$@"\n' >/bin/activate \
    && chmod +x /opt/conda/bin/conda-tool /bin/activate \
    && echo mambauser:x:57439:57439::/home/mambauser:/bin/sh >>/etc/passwd
USER mambauser
WORKDIR /tmp
ENTRYPOINT ["/bin/activate"]
CMD ["sh"]

# Images that were committed on somebody's workstation, with the masks that they had there.
FROM base AS first-gpu
ENV ROCR_VISIBLE_DEVICES=0

FROM base AS upper-gpus
ENV ROCR_VISIBLE_DEVICES=4,5,6,7
