_target_: gan.ring
size: 8000
