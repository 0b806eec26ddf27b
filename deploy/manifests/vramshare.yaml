# Rendered from deploy/chart by deploy/render.sh. Do not edit.
