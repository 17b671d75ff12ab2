"""From the bytes of a picture's file to the patches that the tower takes. Pillow is imported only to decode one."""
