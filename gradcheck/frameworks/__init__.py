"""All that touches a framework. The rest of gradcheck reaches it through protocol.py."""
