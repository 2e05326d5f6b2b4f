# A mesh of two sites, each with a volume for its folder. docs/reference/install.md says how to set it up.
# CI does not run this file.

name: waypost

x-site: &site
  image: waypost
  # An init process reaps what triggers leave behind.
  init: true
  restart: unless-stopped

services:
  hq:
    <<: *site
    build: { context: .., dockerfile: packaging/Containerfile }
    volumes: [hq:/var/lib/waypost]
  shop:
    <<: *site
    volumes: [shop:/var/lib/waypost]

volumes:
  hq:
  shop:
