"""All that knows Keras's objects. The rest of outsize reaches it through `runtime.frameworks`."""
