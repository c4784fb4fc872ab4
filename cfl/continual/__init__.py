"""What a device does about forgetting: replay strategies and regularisers."""
