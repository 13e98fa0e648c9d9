- id: fabric-compat-check
  name: fabric-compat check
  description: List the uses of LightningLite and of Lightning 1.x.
  entry: fabric-compat check
  language: python
  types_or: [python, jupyter]
  # A base class and its subclasses have to be read together.
  require_serial: true
