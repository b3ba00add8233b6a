# Build from the repository's root: docker build -f client/Dockerfile .
FROM python:3.11-slim
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_ROOT_USER_ACTION=ignore

# Dependencies first, so that a change to the code does not fetch torch again. Both images share these layers.
WORKDIR /source
COPY pyproject.toml ./
RUN python -c "import tomllib; print(*tomllib.load(open('pyproject.toml', 'rb'))['project']['dependencies'], sep='\n')" \
    > requirements.txt && pip install -r requirements.txt
COPY README.md LICENSE ./
COPY fedopt fedopt
COPY server/fedopt_server server/fedopt_server
COPY client/fedopt_client client/fedopt_client
RUN pip install --no-deps . && useradd --create-home --uid 1000 fedopt

# The client keeps its state and its audit log here. A new volume takes its owner from this folder.
RUN install -d -o fedopt -g fedopt -m 700 /state
USER fedopt
WORKDIR /home/fedopt
ENTRYPOINT ["fedopt", "client"]
